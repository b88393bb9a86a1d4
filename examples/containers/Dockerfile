# Build it from the repository's root, after `make dist`. It has not been run.
FROM python:3.11-slim-bookworm
ARG TORCH=2.5.1
RUN pip install --no-cache-dir "torch==${TORCH}" "numpy<2" pyzmq
COPY dist/*.whl /tmp/
RUN pip install --no-cache-dir /tmp/*.whl && cudashare doctor --build-shim
COPY examples/camera_zmq.py /app/
WORKDIR /app
