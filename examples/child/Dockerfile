# An application on top of an imgbuild image. Build the parent first: imgbuild build cu121-cudnn8-runtime
FROM localhost/imgbuild/cu121-cudnn8-runtime:latest

# The parent's constraints keep pip from replacing the CUDA stack.
# The secret is optional: behind a proxy with its own CA, pass --secret id=ca,src=BUNDLE.
COPY requirements.txt main.py /app/
RUN --mount=type=secret,id=ca \
    if [ -s /run/secrets/ca ]; then export PIP_CERT=/run/secrets/ca; fi; \
    pip install --no-cache-dir -r /app/requirements.txt
CMD ["python", "/app/main.py"]

# Fails this build if anything above broke the stack.
RUN imgbuild-check
