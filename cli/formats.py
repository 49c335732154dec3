"""What `recx convert FORMAT --help` says of each format. The first line is its summary."""

DESCRIPTIONS = {
    "table": "Your own events, with a user, an item and a time in each row.",
    "sequences": """A user, then that user's items, on each line.

        This is the layout of S3-Rec's and BSARec's files, as in `1 10 11 12`. The separator may be a space, tab, comma,
        semicolon or bar. Several lines of one user are joined, with a warning.
    """,
    "amazon": """Amazon reviews or ratings of 2014, 2018 or 2023, with their metadata.

        Several categories give one set, with the category as the domain. The files meta_* give title, categories, brand
        and description. Reviews' text is never read, because it can reveal held-out events. The data is by McAuley et
        al. (SIGIR 2015), Ni et al. (EMNLP 2019) and Hou et al. (2024), for research with citation.
    """,
    "movielens": """A MovieLens release.

        It reads u.data, ratings.dat or ratings.csv, with the movies and the users.
    """,
    "kuairand": """KuaiRand's logs of short videos.

        It reads log_standard_*, the basic video features and the user features. It reads log_random_* only if you name
        it. Every item that was shown is a row, with the label 1 for a click. It has been run only on generated rows.
    """,
    "kuaisar": """KuaiSAR's logs of search and recommendation.

        It reads rec_inter.csv and src_inter.csv, which together are two domains, and the features. It has been run only
        on generated rows.
    """,
    "google-local": """Google Local reviews, with their metadata.

        Anonymous reviews are dropped and counted. The reviews have been run only as generated rows. The data is by Li
        et al. (ACL 2022) and Yan et al. (SIGIR 2023), for research with citation.
    """,
    "sensors": """Your own sensor readings, with one time step in each row.

        Rows are sorted by time, and split where the label changes, at gaps of over a second or three sampling
        intervals, and where --where dropped a step. All sensors are interpolated to one grid, with a low-pass filter
        where they are over 5% faster. Windows are cut from each segment's start. Times that count from a logger's start
        are seconds, unless the column's name gives a unit.

        Files such as Accelerometer.csv and Gyroscope.csv in one folder are joined by their times. Rows without a label
        are dropped. Labels and wearers that differ only in letter case or leading zeros are one. A table may have 256
        channels, --rate may be ten times its own rate, and all windows may hold 2^30 values. Memory holds them and one
        wearer's rows.

        NAME.npz has `x` (N, T, C), which is not normalised, in float16 unless that loses over 1% of a channel's
        deviation. The class is classes[y]. `subject` counts from 1 into `subjects`, and `position` and `device` from 0.
        `recording` numbers the segments, and `start` is a window's place in its segment. `channels` has names, and
        `rate` Hz.
    """,
    "hhar": """The Heterogeneity Human Activity Recognition recordings.

        It reads the phones' two files, at 50 Hz. The device is the phone's model, and a model without a gyroscope gets
        zeros. It has been run on an excerpt of one phone.
    """,
    "realworld": """The RealWorld activity recordings.

        It reads the accelerometers and gyroscopes at 50 Hz, and drops a position that lacks one. It has been run on one
        walk at one position.
    """,
    "combined": """Several public sets of activity recordings as one.

        It takes the downloads or the converted sets of hhar and realworld, and has nine classes. HHAR's position is
        `pouch`, and RealWorld's device is `watch` or `phone`.
    """,
    "hapt": """The UCI recordings of activities and postural transitions.

        It reads RawData at 50 Hz, and drops the transitions. It has been run on three experiments.
    """,
    "dsads": """The Daily and Sports Activities recordings.

        A window is one segment of 125 rows at 25 Hz, with its last row repeated three times. The magnetometer is left
        out. It has been run only on generated files.
    """,
    "wisdm": """The WISDM recordings of 18 activities with a phone and a watch.

        It reads the folder raw at 20 Hz. Each of a subject's two devices is a client. It has been run only on generated
        files.
    """,
    "images": """Your own images, in one folder for each class.

        JPEG, PNG, BMP, GIF, TIFF, WebP and PPM files of up to 89 million pixels are turned upright, put on white,
        scaled and cropped to a square. Folders such as `train` above the classes are pooled. NAME.npz has `x` (N, H, W,
        3) in uint8, `y` and `classes`.
    """,
    "cifar10": """The CIFAR-10 images.

        It reads the binary or the Python form, without running the pickles. `is_test` and `index` keep the official
        split. It has been run only on generated files.
    """,
    "cifar100": """The CIFAR-100 images.

        It is read as cifar10 is, with the fine labels.
    """,
}
