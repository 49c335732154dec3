catalogue:
  summary: KuaiSAR's recommendation and search logs as two domains, with click labels
  credit: Sun et al. (CIKM 2023), Kuaishou
  terms: CC BY-NC-SA 4.0. No commercial use.
  format: kuaisar
  urls: [https://zenodo.org/records/8181109/files/KuaiSAR_v2.zip]
  md5: {KuaiSAR_v2.zip: ed630f47fb013c5b31bb020c483ef262}
