"""Tune and fit a kernel classifier on scikit-learn's handwritten digits."""

import time

from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

from jaxrk_plus import KernelLogisticRegression

X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, stratify=y, random_state=0)

seconds = []
for _ in range(2):  # The first fit in a process also compiles.
    start = time.perf_counter()
    model = KernelLogisticRegression().fit(X_train, y_train)
    seconds.append(time.perf_counter() - start)

print(f"test error  {1 - model.score(X_test, y_test):.2%}")
print(f"log loss    {log_loss(y_test, model.predict_proba(X_test)):.4f}")
print(f"kernel      {model.kernel_}")
print(f"time        {seconds[0]:.1f} s at first, {seconds[1]:.1f} s once compiled")
