catalogue:
  summary: KuaiRand-Pure's standard logs of videos shown, with click labels
  credit: Gao et al. (CIKM 2022), Kuaishou
  terms: CC BY-SA 4.0.
  format: kuairand
  urls: [https://zenodo.org/records/10439422/files/KuaiRand-Pure.tar.gz]
  md5: {KuaiRand-Pure.tar.gz: 0820331067a3784d9691136f772b35a7}
  counts: {users: 27285, items: 7551, interactions: 1436609}
