# Runs in a seed of unpacked Debian packages: installs them with dpkg, and writes the result as a tar.
set -eu
export DEBIAN_FRONTEND=noninteractive LC_ALL=C
umask 022
cd /bootstrap

mkdir -p /var/lib/dpkg /etc/dpkg/dpkg.cfg.d /etc/apt/apt.conf.d
touch /var/lib/dpkg/status
cp /usr/share/base-passwd/passwd.master /etc/passwd
cp /usr/share/base-passwd/group.master /etc/group
ln -s mawk /usr/bin/awk

cat > /etc/dpkg/dpkg.cfg.d/slim <<'END'
force-unsafe-io
path-exclude /usr/share/doc/*
path-include /usr/share/doc/*/copyright
path-exclude /usr/share/info/*
path-exclude /usr/share/lintian/*
path-exclude /usr/share/locale/*
path-exclude /usr/share/man/*/*
END
cat > /etc/apt/apt.conf.d/slim <<'END'
Acquire::Languages "none";
APT::AutoRemove::SuggestsImportant "false";
Dir::Cache::pkgcache "";
Dir::Cache::srcpkgcache "";
DPkg::Post-Invoke { "rm -f /var/cache/apt/archives/*.deb"; };
END
# No service may start while a package installs.
printf '#!/bin/sh\nexit 101\n' > /usr/sbin/policy-rc.d
chmod 755 /usr/sbin/policy-rc.d

dpkg --force-depends --install base-passwd_*.deb base-files_*.deb
rm /usr/bin/awk
dpkg --force-depends --install mawk_*.deb
dpkg --force-depends --force-confold --unpack ./*.deb
dpkg --force-confold --configure --pending

# Debian's public archive, as apt's own example names it, and never the mirror that this build used.
dpkg-deb --extract apt_*.deb apt
if [ -f apt/usr/share/doc/apt/examples/debian.sources ]; then
    grep -v '^#' apt/usr/share/doc/apt/examples/debian.sources > /etc/apt/sources.list.d/debian.sources
else
    grep '^deb ' apt/usr/share/doc/apt/examples/sources.list > /etc/apt/sources.list
fi

# The same packages must give the same bytes on any day, and on any engine.
rm -rf /var/cache/debconf/*-old /var/lib/dpkg/*-old /var/cache/ldconfig/* /var/log/*.log /etc/shadow- /etc/group-
sed -i -E 's/^([^:]*:[^:]*:)[0-9]+/\1/' /etc/shadow
ln -sfn /proc/mounts /etc/mtab
chmod 755 /
newest=$(stat --format=%Y /var/lib/dpkg/info/*.md5sums | sort -n | tail -n 1)
tar --create --file root.tar --directory / --one-file-system --numeric-owner --sort=name --anchored \
    --mtime="@$newest" --clamp-mtime \
    --exclude ./bootstrap --exclude ./.dockerenv --exclude './dev/*' --exclude './proc/*' --exclude './sys/*' \
    --exclude ./etc/hosts --exclude ./etc/hostname --exclude ./etc/resolv.conf \
    --exclude ./run/.containerenv --warning=no-file-changed . || [ $? -eq 1 ]
