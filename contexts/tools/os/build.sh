# Sourced by each step that may use the network. It points apt and pip at the build's secrets through
# variables and files in memory, so that no mirror, password or private CA reaches a layer.

export DEBIAN_FRONTEND=noninteractive APT_CONFIG=/dev/shm/apt.conf

# An installer's cache would stay in the layer, with the index's address and often its password.
export PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1 PDM_NO_CACHE=1

# apt's own user does not exist in a container that has a single user ID.
cat > "$APT_CONFIG" <<'END'
APT::Sandbox::User "root";
APT::Get::Assume-Yes "true";
APT::Install-Recommends "false";
APT::Update::Error-Mode "any";
APT::Keep-Downloaded-Packages "false";
Acquire::Retries "3";
Dir::Cache { pkgcache ""; srcpkgcache ""; };
DPkg::Options { "--force-confold"; };
END

if [ -s /run/secrets/ca ]; then
    export SSL_CERT_FILE=/dev/shm/ca.pem PIP_CERT=/dev/shm/ca.pem REQUESTS_CA_BUNDLE=/dev/shm/ca.pem
    export CURL_CA_BUNDLE=/dev/shm/ca.pem
    { cat /run/secrets/ca; echo; cat /etc/ssl/certs/ca-certificates.crt 2>/dev/null || true; } > "$SSL_CERT_FILE"
    echo "Acquire::https::CAInfo \"$SSL_CERT_FILE\";" >> "$APT_CONFIG"
fi
if [ -s /run/secrets/pip ]; then export PIP_CONFIG_FILE=/run/secrets/pip; fi
if [ -s /run/secrets/netrc ]; then export NETRC=/run/secrets/netrc; fi
if [ -s /run/secrets/apt ]; then cat /run/secrets/apt >> "$APT_CONFIG"; fi
if [ -s /run/secrets/apt-sources ]; then
    # The mirror stands in for the distribution's sources; any others that the base has still count.
    mkdir -p /dev/shm/sources
    cp /etc/apt/sources.list.d/* /dev/shm/sources 2>/dev/null || true
    rm -f /dev/shm/sources/debian.sources /dev/shm/sources/ubuntu.sources
    echo 'Dir::Etc { SourceList "/run/secrets/apt-sources"; SourceParts "/dev/shm/sources"; };' >> "$APT_CONFIG"
    # apt names its lists after the mirror, and a fork's step may leave them behind.
    trap 'rm -rf /var/lib/apt/lists/*' EXIT
fi

apt_update() { apt-get --quiet update; }

apt_install() { apt-get --quiet install -- "$@"; }

# Takes the day and the machine out of what this step's packages wrote, so that a later build gives the same bytes.
forget_the_build() {
    if [ /etc/shadow -nt "$APT_CONFIG" ]; then
        sed -i -E 's/^([^:]*:[*!]+:)[0-9]+/\1/' /etc/shadow
        rm -f /etc/shadow-
    fi
    find /etc/machine-id /var/lib/dbus/machine-id -type f -newer "$APT_CONFIG" -exec truncate -s 0 {} + 2>/dev/null || true
    # These caches hold the times of files, and are made again when they are needed.
    find /var/cache/fontconfig /var/cache/man -type f -newer "$APT_CONFIG" -delete 2>/dev/null || true
}

apt_clean() {
    # The SBOM wants each package's hash, which only apt's lists know.
    mkdir -p /opt/imgbuild
    dpkg-query --show --showformat '${Package}=${Version}\n' | xargs apt-cache show 2>/dev/null |
        awk '/^Package:/ { name = $2 } /^Version:/ { version = $2 } /^SHA256:/ { print name "=" version, $2 }' |
        sort -u >> /opt/imgbuild/deb-hashes.txt
    apt-get clean
    rm -rf /var/lib/apt/lists/* /var/cache/debconf/*-old /var/lib/dpkg/*-old /var/cache/ldconfig/* \
        /var/log/apt/* /var/log/dpkg.log /var/log/alternatives.log /var/log/fontconfig.log
    forget_the_build
}

pip_install() {
    /opt/venv/bin/pip install --no-deps --require-hashes --only-binary :all: --no-cache-dir \
        --disable-pip-version-check --no-warn-script-location -r "$1"
}

# make_venv PYTHON MINOR WHEELS. The versioned folders are links, so that a wheel's layer fits every Python.
make_venv() {
    "$1" -m venv --without-pip /opt/venv &&
        mv "/opt/venv/lib/python$2" /opt/venv/lib/python &&
        ln -s python "/opt/venv/lib/python$2" &&
        mkdir -p /opt/venv/include/site/python &&
        ln -s python "/opt/venv/include/site/python$2" &&
        /opt/venv/bin/python "$(echo "$3"/pip-*.whl)/pip" install --isolated --no-cache-dir --no-index \
            --no-warn-script-location --find-links "$3" pip
}

# Takes pip out of its package, since python3-venv would leave wheel archives and setuptools in the image.
venv_from_apt() {
    mkdir /tmp/pip &&
        (cd /tmp/pip && apt-get --quiet download python3-pip-whl && dpkg-deb --extract ./*.deb .) &&
        make_venv /usr/bin/python3 "$1" /tmp/pip/usr/share/python-wheels &&
        rm -r /tmp/pip
}

venv_from_conda() {
    # conda's OpenSSL has a bundle of its own, which lacks a company's CA.
    for bundle in /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt /etc/ssl/ca-bundle.pem; do
        if [ -f "$bundle" ]; then
            ln -sf "$bundle" /opt/python/ssl/cacert.pem
            break
        fi
    done
    make_venv /opt/python/bin/python3 "$1" "/opt/python/lib/python$1/ensurepip/_bundled"
}
