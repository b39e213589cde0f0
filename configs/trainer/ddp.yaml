# Stack this on another config to train on every GPU of the machine, or add --trainer.devices=N.
trainer:
  strategy: ddp
  devices: auto
