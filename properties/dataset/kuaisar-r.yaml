catalogue:
  summary: The 1,791 users of KuaiSAR's recommendation log that MRFF's authors published, with click labels
  credit: Sun et al. (CIKM 2023), Kuaishou; selected by Zhang et al. (AAAI 2025)
  terms: CC BY-NC-SA 4.0. No commercial use.
  format: table
  urls:
    - https://raw.githubusercontent.com/Zhangcx19/AAAI-25-MRFF/3096655/dataset/KuaiSAR-R/df.csv
    - https://raw.githubusercontent.com/Zhangcx19/AAAI-25-MRFF/3096655/dataset/KuaiSAR-R/video_features.csv
    - https://raw.githubusercontent.com/Zhangcx19/AAAI-25-MRFF/3096655/dataset/KuaiSAR-R/user_features.csv
  columns: {user: user_id, item: video_id, time: timestamp, label: is_click}
  side_files: {item_file: video_features.csv, user_file: user_features.csv}
  counts: {users: 1791, items: 69704, interactions: 117590}
benchmark: true
