name: covidnets

services:
  covidnets:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    image: covidnets
    # Published on loopback, because these ports have neither TLS nor authentication.
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:8001:8001
      - 127.0.0.1:8002:8002
    # Triton passes every tensor to its Python models through shared memory.
    shm_size: 1gb
    volumes:
      - engines:/var/cache/covidnets
    read_only: true
    tmpfs:
      - /tmp
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    stop_grace_period: 40s
    restart: unless-stopped

volumes:
  engines:
