# Add to compose.yaml with a second -f.
services:
  covidnets:
    environment: !reset {}
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

# Kept apart, so that a CPU engine from an earlier start is not served on the GPU machine.
volumes:
  engines:
    name: covidnets_gpu_engines
