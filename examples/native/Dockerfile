# A program with no Python, compiled in devel and run in runtime.
# Build the parents first: imgbuild build cu121-cudnn8-devel cu121-cudnn8-runtime
FROM localhost/imgbuild/cu121-cudnn8-devel:latest AS compile
COPY versions.cu /src/
RUN nvcc /src/versions.cu -o /src/versions -lcudnn -lcublas

FROM localhost/imgbuild/cu121-cudnn8-runtime:latest
COPY --from=compile /src/versions /usr/local/bin/
CMD ["versions"]
