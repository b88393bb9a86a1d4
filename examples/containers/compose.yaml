# A camera on torch 2.5 and a detector on torch 2.1, with one volume in common. It has not been run.
#
#   make dist && docker compose -f examples/containers/compose.yaml up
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
    build: { context: ../.., dockerfile: examples/containers/Dockerfile, args: { TORCH: 2.1.2 } }
    command: python camera_zmq.py detector tcp://*:5555
  camera:
    <<: *sharing
    build: { context: ../.., dockerfile: examples/containers/Dockerfile, args: { TORCH: 2.5.1 } }
    command: python camera_zmq.py camera tcp://detector:5555

volumes:
  cudashare:
