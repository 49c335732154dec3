catalogue:
  summary: KuaiRand-Pure's standard logs of videos shown, with click labels
  credit: Gao et al. (CIKM 2022), Kuaishou
  terms: CC BY-SA 4.0.
  format: kuairand
  urls: [https://zenodo.org/records/10439422/files/KuaiRand-Pure.tar.gz]
  md5: {KuaiRand-Pure.tar.gz: 0820331067a3784d9691136f772b35a7}
  # The publisher's 27,285 users include those who are only in the random log.
  counts: {users: 27077, items: 7551, interactions: 1436609}
