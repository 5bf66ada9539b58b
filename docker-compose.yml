# A test network with play money and one cheat in it. See docs/how-to/docker-and-gpus.md.
#
#   docker compose up --build -d
#   docker compose logs -f demo                 the dashboard is at http://127.0.0.1:8000
#   tdml submit examples/digits_job.py          from the host
#   tdml serve --job 1 --replicas 2             from the host, once the demo has ended
#   docker compose --profile gpu up --build -d  also a validator and a trainer on NVIDIA cards
name: tdml

x-service: &service
  image: tdml
  pull_policy: never
  restart: unless-stopped
  stop_grace_period: 1m # a dozen copies of PyTorch are slow to unload on a busy machine
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    options: { max-size: 10m, max-file: "3" }
  environment: &environment
    TDML_RPC_URL: http://chain:8545
    TDML_THREADS: 1
    TDML_MEMORY: 1 GiB
    TDML_MAX_JOBS: 4
    TDML_WORKERS: 2
    # A validator or a server has one name for the host and for containers, such as
    # server-1.localhost. On the host, gRPC takes any such name for loopback, where the port is
    # published. In here it must ask Docker's DNS, which knows the name as an alias.
    GRPC_DNS_RESOLVER: native

x-node: &node
  <<: *service
  depends_on:
    deploy: { condition: service_completed_successfully }

# The host needs NVIDIA's driver and Container Toolkit.
x-gpu-node: &gpu-node
  <<: *node
  profiles: [gpu]
  image: tdml-gpu
  environment:
    <<: *environment
    TDML_DEVICE: cuda # fail without a card, where `auto` would take the CPU
    TDML_MEMORY: ${TDML_GPU_MEMORY:-2 GiB} # for each worker; these nodes may share one card
    TDML_MAX_JOBS: 1
    TDML_WORKERS: 1
  deploy:
    resources:
      reservations:
        devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

x-task: &task
  <<: *service
  restart: "no"
  healthcheck: { disable: true }

services:
  chain:
    <<: *service
    build: .
    command: chain --host 0.0.0.0
    ports: ["127.0.0.1:${TDML_CHAIN_PORT:-8545}:8545"]
    volumes: ["chain:/data"]
    healthcheck:
      test: [CMD, python, -S, /opt/tdml/source/docker/health.py, "8545", rpc]

  # It deploys once, and upgrades the contracts in a volume from an earlier release.
  deploy:
    <<: *task
    command: deploy
    depends_on:
      chain: { condition: service_healthy }

  api:
    <<: *node
    command: api --host 0.0.0.0
    ports: ["127.0.0.1:${TDML_API_PORT:-8000}:8000"]
    volumes: ["api:/data"]
    healthcheck:
      test: [CMD, python, -S, /opt/tdml/source/docker/health.py, "8000"]

  validator-1:
    <<: *node
    command: validator --bind 0.0.0.0 --advertise validator-1.localhost:7101
    ports: ["127.0.0.1:7101:7101"]
    volumes: ["validator-1:/data"]
    networks:
      default: { aliases: [validator-1.localhost] }

  validator-2:
    <<: *node
    command: validator --bind 0.0.0.0 --advertise validator-2.localhost:7102
    ports: ["127.0.0.1:7102:7102"]
    volumes: ["validator-2:/data"]
    networks:
      default: { aliases: [validator-2.localhost] }

  validator-3:
    <<: *node
    command: validator --bind 0.0.0.0 --advertise validator-3.localhost:7103
    ports: ["127.0.0.1:7103:7103"]
    volumes: ["validator-3:/data"]
    networks:
      default: { aliases: [validator-3.localhost] }

  # These share a volume. With --replica each takes a numbered folder in it, and so its own key.
  server-1:
    <<: *node
    command: server --replica --bind 0.0.0.0 --advertise server-1.localhost:7201
    ports: ["127.0.0.1:7201:7201"]
    volumes: ["servers:/data"]
    networks:
      default: { aliases: [server-1.localhost] }

  server-2:
    <<: *node
    command: server --replica --bind 0.0.0.0 --advertise server-2.localhost:7202
    ports: ["127.0.0.1:7202:7202"]
    volumes: ["servers:/data"]
    networks:
      default: { aliases: [server-2.localhost] }

  server-3:
    <<: *node
    command: server --replica --bind 0.0.0.0 --advertise server-3.localhost:7203
    ports: ["127.0.0.1:7203:7203"]
    volumes: ["servers:/data"]
    networks:
      default: { aliases: [server-3.localhost] }

  cheat:
    <<: *node
    command: trainer --adversary sign-flip # it asks for less than the others, and is hired first
    volumes: ["cheat:/data"]

  trainer:
    <<: *node
    command: trainer --replica
    volumes: ["trainers:/data"]
    deploy: { replicas: 2 }

  # Only a validator with the same build and kind of card can replay a trainer's native work.
  gpu-validator:
    <<: *gpu-node
    build:
      context: .
      args: { TORCH_INDEX: "${TDML_TORCH_INDEX:-https://pypi.org/simple}" } # PyPI's has CUDA
    command: validator --bind 0.0.0.0 --advertise gpu-validator.localhost:7104
    ports: ["127.0.0.1:7104:7104"]
    volumes: ["gpu-validator:/data"]
    networks:
      default: { aliases: [gpu-validator.localhost] }

  gpu-trainer:
    <<: *gpu-node
    command: trainer --replica
    volumes: ["gpu-trainers:/data"]

  demo:
    <<: *task
    entrypoint: [tdml]
    command: submit --follow /opt/tdml/source/examples/digits_job.py
    depends_on:
      validator-1: { condition: service_healthy }
      validator-2: { condition: service_healthy }
      validator-3: { condition: service_healthy }
      server-1: { condition: service_healthy }
      server-2: { condition: service_healthy }
      server-3: { condition: service_healthy }
      cheat: { condition: service_healthy }
      trainer: { condition: service_healthy }

volumes:
  chain:
  api:
  validator-1:
  validator-2:
  validator-3:
  servers:
  cheat:
  trainers:
  gpu-validator:
  gpu-trainers:
