DOMAIN_FIELD: music_type        # As in AutoCDSR's paper. The column `domain` has the tab that showed the video.

catalogue:
  summary: KuaiRand-1K's standard logs of videos shown to 1,000 users, with click labels and music types as domains
  credit: Gao et al. (CIKM 2022), Kuaishou
  terms: CC BY-SA 4.0.
  format: kuairand
  urls: [https://zenodo.org/records/10439422/files/KuaiRand-1K.tar.gz]
  md5: {KuaiRand-1K.tar.gz: 6b0b9c8222d67fcd4c676218edca3f1f}
  columns: {domain: tab}
