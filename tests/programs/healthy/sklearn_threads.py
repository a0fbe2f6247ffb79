"""Four threads fit scikit-learn models, with joblib threads and OpenMP inside."""

from concurrent.futures import ThreadPoolExecutor

from sklearn import cluster, datasets, ensemble, linear_model, neighbors, svm

X, y = datasets.make_classification(300, random_state=0)


def work(i):
    ensemble.RandomForestClassifier(8, n_jobs=2).fit(X, y).predict(X)
    ensemble.HistGradientBoostingClassifier(max_iter=3).fit(X, y)
    cluster.KMeans(3, n_init=1).fit(X), svm.SVC().fit(X, y), linear_model.LogisticRegression().fit(X, y)
    neighbors.KNeighborsClassifier().fit(X, y).predict(X)


with ThreadPoolExecutor(4) as pool:
    list(pool.map(work, range(4)))
print("ok")
