# A company's base: it trusts the company's CA and runs as a user who is not root.
extends: cu121-cudnn8-runtime
description: GPU base image for internal services
copy: {certs/: /usr/local/share/ca-certificates/}
run: [update-ca-certificates]
user: app
workdir: /srv/app
probes:
  company-ca: openssl verify /usr/local/share/ca-certificates/acme-root.crt
