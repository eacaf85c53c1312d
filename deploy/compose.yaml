name: covidnets

x-container: &container
  image: covidnets
  # NVIDIA's image asks for every GPU, and gets them wherever NVIDIA's runtime is the default.
  environment:
    NVIDIA_VISIBLE_DEVICES: void
  read_only: true
  tmpfs:
    - /tmp
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  stop_grace_period: 40s
  restart: unless-stopped

services:
  covidnets:
    <<: *container
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    # Published on loopback, because these ports have neither TLS nor authentication.
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:8001:8001
      - 127.0.0.1:8002:8002
    # Triton passes every tensor to its Python models through shared memory.
    shm_size: 1gb
    volumes:
      - engines:/var/cache/covidnets

  listener:
    <<: *container
    # The server's service builds the image.
    pull_policy: never
    profiles: [listener]
    depends_on:
      covidnets: {condition: service_healthy}
    command:
      - listen
      - --host=0.0.0.0
      - --url=covidnets:8001
      - --output=/results
      - --allow=${COVIDNETS_CALLER:-PACS}
      - --send-to=${COVIDNETS_PACS:-}
    ports:
      - ${COVIDNETS_LISTEN_ON:-127.0.0.1}:11112:11112
    volumes:
      - results:/results
    healthcheck: {disable: true}

volumes:
  engines:
  results:
