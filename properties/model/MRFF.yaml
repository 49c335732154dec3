public_ffns: 0
private_ffn: true
n_groups: 4
