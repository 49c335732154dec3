"""A small shop whose items' popularity is known: a > b > c > d > e in all, and e > d in the last week."""

import recbole_ext
from tests.support import HEADER, write_file

ITEM_FILE = """item_id:token\ttitle:token\tin_stock:token\tprice:float\ttags:token_seq
a\tApple\tTrue\t1.5\tfruit red
b\tBread\tFalse\t3\tbaked_goods
c\t=Cherry\tTrue\t12\tfruit red
d\tDate\tTrue\t\tfruit
e\tEgg\tFalse\t0.5\t
"""


def train_shop(model="Pop", output="run", **settings):
    old = [f"{user}\t{item}\t{day * 86_400}" for user in "1234" for day, item in enumerate("abcd"[: 5 - int(user)])]
    old += ["5\ta\t0", "5\tb\t1", "5\tc\t2", "5\td\t3", "6\ta\t0", "6\tb\t1", "6\tc\t2", "7\ta\t0", "7\tb\t1"]
    recent = ["8\te\t9000000", "9\te\t9000001", "9\td\t9000002"]
    write_file("shop", "\n".join([HEADER, *old, *recent]))
    write_file("shop", ITEM_FILE, "item")
    recbole_ext.train(model, "shop", output, {"eval_args": {"split": {"RS": [1, 0, 0]}}, "mask_seen": True} | settings)
    return output
