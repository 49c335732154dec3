title: STARRec beside SASRec and Pop on MovieLens 100K
datasets: [ml-100k]
seeds: [1, 2, 3]
settings: {epochs: 10, mask_seen: true}
variants: [SASRec, STARRec, Pop]
