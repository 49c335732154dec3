# With `train --from`, these replace the earlier run's values. --config and --set change them.
# They were chosen on validation cases of online-retail. An epoch is short: see warm_start_replay in overall.yaml.
epochs: 20
eval_step: 5
lr_schedule: cosine
lr_schedule_epochs: ~
lr_warmup_epochs: 0.1
penalty_warmup: 0
