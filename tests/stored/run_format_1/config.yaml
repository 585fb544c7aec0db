name: dinov2_vitl16
seed: 0
run:
  dir: tests/stored/run_format_1
  steps: 6
  epochs: null
  stop_at: 3
  accept_changes: false
batch:
  size: 8
  micro: 4
data:
  path: sample:train
  mean:
  - 0.485
  - 0.456
  - 0.406
  std:
  - 0.229
  - 0.224
  - 0.225
  workers: null
model:
  dim: 8
  depth: 1
  heads: 1
  patch_size: 4
  channels: 3
  ffn: mlp
  ffn_ratio: 4.0
  ffn_align: 8
  qkv_bias: full
  layer_scale: 1.0e-05
  norm_eps: 1.0e-06
  registers: 0
  mask_token: true
  token_std: 1.0e-06
  local_norm: false
  position: table
  table_grid: 4
  table_offset: 0.1
  table_antialias: false
  rope_base: 100.0
  rope_rescale: 1.0
  drop_path: 0.3
  drop_path_kind: subset
heads:
  cls:
    hidden: 8
    bottleneck: 4
    prototypes: 10
    last_layer: gain
  patch:
    hidden: 2048
    bottleneck: 256
    prototypes: 65536
    last_layer: gain
  patch_mode: shared
init:
  weights: null
crops:
  global_size: 16
  local_size: 8
  local_count: 2
  global_area:
  - 0.32
  - 1.0
  local_area:
  - 0.05
  - 0.32
  flip: 0.5
colour:
  jitter: 0.8
  brightness: 0.4
  contrast: 0.4
  saturation: 0.2
  hue: 0.1
  grey: 0.2
  blur:
  - 0.0
  - 0.9
  - 0.5
  blur_kernel: gaussian
  solarise: 0.2
masks:
  share: 0.5
  ratio:
  - 0.1
  - 0.5
  kind: stratified
loss:
  targets: centering
  sinkhorn_rounds: 3
  centre_momentum: 0.9
  centre_patches: masked
  student_temperature: 0.1
  dino_weight: 1.0
  ibot_weight: 1.0
  koleo_weight: 0.0
gram:
  weights: null
  crop_size: null
  refresh_every: 10000
  first_refresh: 0
  max_refreshes: 3
distill:
  teacher: null
optim:
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  clip: 3.0
  clip_scope: module
  layer_decay: 0.9
  patch_embed_lr: 0.2
  freeze_mode: zero_lr
schedule:
  lr:
    start: 0.0
    peak: 0.002
    end: 1.0e-06
    warmup:
      steps: 0
      epochs: null
      share: null
    decay:
      steps: null
      epochs: null
      share: null
    per_epoch: false
  weight_decay:
    start: 0.0
    peak: 0.04
    end: 0.4
    warmup:
      steps: null
      epochs: null
      share: null
    decay:
      steps: null
      epochs: null
      share: null
    per_epoch: false
  momentum:
    start: 0.0
    peak: 0.992
    end: 1.0
    warmup:
      steps: null
      epochs: null
      share: null
    decay:
      steps: null
      epochs: null
      share: null
    per_epoch: false
  temperature:
    start: 0.04
    peak: 0.07
    end: null
    warmup:
      steps: 2
      epochs: null
      share: 0.3
    decay:
      steps: null
      epochs: null
      share: null
    per_epoch: false
  patch_temperature:
    start: 0.0
    peak: 0.0
    end: null
    warmup:
      steps: null
      epochs: null
      share: null
    decay:
      steps: null
      epochs: null
      share: null
    per_epoch: false
  local_weight:
    start: 0.0
    peak: 1.0
    end: null
    warmup:
      steps: null
      epochs: null
      share: null
    decay:
      steps: null
      epochs: null
      share: null
    per_epoch: false
  gram_weight:
    start: 0.0
    peak: 1.0
    end: null
    warmup:
      steps: null
      epochs: null
      share: null
    decay:
      steps: null
      epochs: null
      share: null
    per_epoch: false
  freeze:
    steps: 0
    epochs: null
    share: 0.01
  lr_scaling: none
  scale_lr_end: false
  exact_end: false
compute:
  device: cpu
  precision: auto
  float8: none
  attention: sdpa
  compile: null
  recompute: none
  sharding: hybrid
  shard_size: null
  loss_chunk_mib: null
  keep_logits_mib: 1024.0
  keep_weights_mib: 3072.0
  packed: true
  chunked_loss: true
  deterministic: false
checkpoint:
  every: 1000
  keep: 3
  keep_every: null
  background: true
log:
  every: 1
  profile_steps: []
eval:
  val: null
  train: null
  holdout: 0.0
  every: 5000
  k: 20
  max_train: 32
  max_val: 8
  crop_share: 0.875
health:
  max_skips: 5
  collapse_steps: 200
  timeout_s: 900.0
wandb:
  project: null
  entity: null
  name: null
  mode: null
cluster:
  launcher: slurm
  nodes: 1
  gpus_per_node: 8
  ranks_per_node: null
  cpus_per_rank: 10
  memory_gib: null
  hours: 24.0
  signal_delay_s: 300
  max_crashes: 3
  partition: null
  account: null
  qos: null
  constraint: null
  sbatch: {}
  setup: []
  environment: {}
  data: null
  card: H100
  card_gib: 80.0
  share_of_peak: 0.35
