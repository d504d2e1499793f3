# From requirements.txt. Build it with: imgbuild build speech-server
description: Speech to text
# Hosts that have this image pull only the rest.
extends: cu128-cudnn9-torch2.10
# Read where they are, at each build.
requirements: [../requirements.txt]
workdir: /app
# Paths start from images/. .dockerignore says what is left out.
copy: {..: /app}
models: [openai/whisper-tiny]
user: app
expose: [8000]
cmd: uvicorn server:app --host 0.0.0.0 --port 8000
healthcheck: {command: curl -f localhost:8000/health, start_period: 2m}
service_probes: {transcribes: python tests/transcribe.py}
probe_files: [../tests/]
