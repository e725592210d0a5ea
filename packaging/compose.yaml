# vLLM beside the sidecar, on a host with NVIDIA's container runtime:
#   MODEL=Qwen/Qwen3-8B docker compose -f packaging/compose.yaml up
name: kvring

services:
  # A folder that Docker makes on the host is root's.
  prepare:
    image: &image kvring:0.2.0
    build: &build
      context: ..
      dockerfile: packaging/Containerfile
    user: "0"
    entrypoint: [install, -d, -o, kvring, -g, kvring, -m, "0700", /pool]
    healthcheck:
      disable: true
    network_mode: none
    volumes:
      - &pool /dev/shm/kvring:/pool

  kvring:
    image: *image
    build: *build
    depends_on:
      prepare:
        condition: service_completed_successfully
    restart: unless-stopped
    runtime: nvidia
    pid: host # CUDA IPC fails between two processes with the same PID number
    cap_drop: [ALL]
    cap_add: [SYS_NICE] # lets the seccomp profile allow NUMA placement
    security_opt:
      - no-new-privileges:true
      - seccomp=./seccomp.json
    ulimits:
      memlock: -1
    stop_grace_period: 10m
    environment:
      KVRING_POOL_SIZE: ${POOL_SIZE:-8GiB}
      KVRING_POOL_FILE: /pool/kvring.pool
      KVRING_SSD_DIR: /var/lib/kvring
      KVRING_ERASURE_LOG: /var/lib/kvring/erasures
      KVRING_SSD_SIZE: ${SSD_SIZE:-50GiB}
      KVRING_HTTP: :7102
    ports:
      - 127.0.0.1:7102:7102
    volumes:
      - socket:/run/kvring
      - ssd:/var/lib/kvring
      - *pool

  # It starts and serves with or without the sidecar, so it does not wait for it.
  vllm:
    image: vllm-kvring
    build:
      context: ..
      dockerfile: packaging/Containerfile.vllm
    command:
      - ${MODEL:-Qwen/Qwen3-0.6B}
      - --kv-transfer-config
      - '{"kv_connector": "KvringConnector", "kv_role": "kv_both", "kv_load_failure_policy": "recompute"}'
    group_add: ["10001"] # may write to the socket
    shm_size: 8gb # for vLLM's own workers
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      - socket:/run/kvring:ro
      - models:/root/.cache/huggingface

volumes:
  socket:
  ssd:
  models:
