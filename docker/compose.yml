# boxloop, a worker and Redis. `--profile studio` adds Label Studio on PostgreSQL. See docs/deployment.md.
name: boxloop

x-boxloop: &boxloop
  build: {context: .., dockerfile: docker/Dockerfile}
  env_file: .env
  environment:
    LABEL_STUDIO_URL: ${LABEL_STUDIO_URL:?set it in docker/.env}
    BOXLOOP_REDIS_URL: redis://redis:6379/0
  volumes: [data:/data]
  networks: [default, queue]
  extra_hosts: [host.docker.internal:host-gateway]
  depends_on:
    redis: {condition: service_healthy}
  init: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  restart: unless-stopped

services:
  boxloop:
    <<: *boxloop
    networks:
      # Label Studio refuses a webhook whose host name has no dot. Connect with http://boxloop.internal:9090.
      default: {aliases: [boxloop.internal]}
      queue: {}
    ports: ["${PUBLISH_ON:-127.0.0.1}:9090:9090"]

  worker:
    <<: *boxloop
    command: [worker]
    cpu_shares: 64 # serving goes first; niceness does not reach across containers
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import os, redis; redis.from_url(os.environ["BOXLOOP_REDIS_URL"]).ping()

  redis:
    image: redis:8-alpine
    command: [redis-server, --save, ""] # it holds nothing that a sync does not rebuild
    networks: [queue]
    healthcheck: {test: [CMD, redis-cli, ping], interval: 5s}
    restart: unless-stopped

  label-studio:
    profiles: [studio]
    image: heartexlabs/label-studio:1.23.2
    environment:
      DJANGO_DB: default
      POSTGRE_HOST: postgres
      POSTGRE_PORT: "5432"
      POSTGRE_NAME: postgres
      POSTGRE_USER: postgres
      POSTGRE_PASSWORD: ${POSTGRES_PASSWORD:-}
      ML_BLOCK_LOCAL_IP: "false"
      SSRF_PROTECTION_ENABLED: "false"
    ports: ["${PUBLISH_ON:-127.0.0.1}:8080:8080"]
    volumes: [studio:/label-studio/data]
    networks: [default, database]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck: {test: [CMD, curl, -fs, "http://localhost:8080/health"], start_period: 3m}
    restart: unless-stopped

  postgres:
    profiles: [studio]
    image: postgres:18
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-} # it refuses to start with an empty one
    volumes: [postgres:/var/lib/postgresql]
    networks: [database]
    healthcheck: {test: [CMD, pg_isready, -h, localhost, -U, postgres], interval: 5s}
    restart: unless-stopped

networks:
  queue: {internal: true}
  database: {internal: true}

volumes:
  data:
  studio:
  postgres:
