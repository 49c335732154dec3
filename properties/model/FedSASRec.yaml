backbone: SASRec
