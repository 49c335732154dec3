# RecBole's version counts an item once in a batch, sampled negatives included. Of a preset, Pop takes only `mask_seen`.

epochs: 1
