# What all of recx's own models share. A model's file is applied on top of this.
preset: ~                       # quick, tuned, or best with item text: settings from the folder `preset`.
loss_type: CE                   # CE: softmax over all items. BPR: one uniform negative.
softmax_samples: auto           # About this many sampled items in the softmax; or full. sampled: from 2048 up, by the
                                # catalogue's size. auto: full up to 100,000 items, and then as sampled but from 4096.
uniform_negatives: ~            # In place of that: this many uniform negatives for each target, with no correction.
cosine_temperature: ~           # Scores are cosines divided by this, such as 0.05. ~ means dot products.
seen_offset: false              # Learn an offset for the scores of items in the user's whole history, by how long ago
                                # and how often they occurred. It does not go with uniform_negatives.
repeat_term: false              # In place of that: a small network of the user's counts, recency and usual gap.
trend_term: false               # Add a learned sum of each item's log counts under several half-lives.
side_features: ~                # Columns of the events, items or users, such as [brand, price], to read beside the ids.
                                # Numbers fall into 16 bins of equal size. Training blanks a tenth of the events' and
                                # users' values, so that the model also serves histories without them.
layer_norm_eps: 1e-12
initializer_range: 0.02
embedding_noise: 0.0            # A control: Gaussian noise on input vectors, relative to their own size.
use_events: false               # Add a learned vector for each event's type to its input.

use_text: false                 # Item vector = id vector + projected text.
text_scale: 3.0                 # Multiplies the projected text.
text_learning_rate: ~           # For the projection. ~ means learning_rate.
id_dropout: 0.0                 # The share of id vectors hidden at each step, so that text alone learns to serve.
