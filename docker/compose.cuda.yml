# docker compose -f compose.yml -f compose.cuda.yml up -d
x-cuda: &cuda
  build:
    args: {TORCH: cuda}
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

services:
  boxloop: *cuda
  worker: *cuda
