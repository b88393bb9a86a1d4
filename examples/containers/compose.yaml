# A camera on torch 2.5 and a detector on torch 2.1, with one volume in common.
#
#   make dist && docker compose -f examples/containers/compose.yaml up --build
#
# CAMERA_BASE and DETECTOR_BASE choose other base images. Any with Python, pip and torch will do.
x-sharing: &sharing
  environment:
    CUDASHARE_DIR: /cudashare
  volumes:
    - cudashare:/cudashare
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, device_ids: ["0"], capabilities: [gpu] }

services:
  detector:
    <<: *sharing
    build:
      context: ../..
      dockerfile: examples/containers/Dockerfile
      args:
        BASE: ${DETECTOR_BASE:-pytorch/pytorch:2.1.2-cuda12.1-cudnn8-runtime}
    command: python camera_zmq.py detector tcp://*:5555
  camera:
    <<: *sharing
    build:
      context: ../..
      dockerfile: examples/containers/Dockerfile
      args:
        BASE: ${CAMERA_BASE:-pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime}
    command: python camera_zmq.py camera tcp://detector:5555

volumes:
  cudashare:
