# accelerate launch --config_file examples/zero2.yaml -m embedfit convert MODEL TEXT --recipe llm2vec-japanese --out RUN
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 2
mixed_precision: bf16
deepspeed_config:
  zero_stage: 2
  offload_optimizer_device: cpu # or nvme, with offload_optimizer_nvme_path
  gradient_accumulation_steps: 1
  zero3_init_flag: false
