"""One MRFF round with clients in batches, beside one client at a time, which is scaled up from a sample.

python scripts/benchmark_federated.py --dataset NAME
"""

import argparse

from benchmarks.clients import round_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dataset", required=True)
    clients, batched, single = round_seconds(parser.parse_args().dataset)
    print(f"| {clients:,} clients | {batched:.2f} s | one at a time: {single:.1f} s | {single / batched:.1f}x |")


if __name__ == "__main__":
    main()
