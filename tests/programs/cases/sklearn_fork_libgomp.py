"""KMeans works in the parent, and then never returns in a forked child.

Report: https://github.com/scikit-learn/scikit-learn/issues/23823
Needs: scikit-learn 1.5.2, numpy 2.2.6
Observed: libgomp started its team before fork(). The child has the team's state but none of its threads,
and waits at the team's barrier. No lock was held at the fork. --fixed uses spawn.
"""

import multiprocessing
import os
import sys

os.environ["OMP_NUM_THREADS"] = "2"
import numpy as np
from sklearn.cluster import KMeans


def cluster():
    points = np.random.default_rng(1).random((3000, 4))
    KMeans(n_clusters=3, n_init=1, max_iter=5).fit(points)


if __name__ == "__main__":
    cluster()
    context = multiprocessing.get_context("spawn" if "--fixed" in sys.argv else "fork")
    child = context.Process(target=cluster, name="clusterer")
    child.start()
    print("ready", flush=True)
    child.join()
    print("done")
