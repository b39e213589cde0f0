# Stack this on another config to train on every GPU of the machine, or add --trainer.devices=N.
trainer:
  accelerator: auto
  strategy: ddp
  devices: auto
