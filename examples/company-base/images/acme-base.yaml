# A company's base: it trusts the company's CA and runs as a user who is not root.
extends: cu121-cudnn8-runtime
description: GPU base image for internal services
packages: [requests]
certificates: [certs/acme-root.crt]
user: app
workdir: /srv/app
probes:
  # requests brings a list of CAs of its own, so that is the one to look at.
  company-ca: |
    python -c "
    import certifi, ssl
    trusted = ssl.create_default_context(cafile=certifi.where()).get_ca_certs()
    assert any('Example root CA' in str(it['subject']) for it in trusted)
    "
