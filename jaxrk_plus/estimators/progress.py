"""A progress bar for long fits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm


@contextmanager
def progress(name: str, verbose: bool | str) -> Iterator[Callable[[str], None]]:
    """Yield a function that counts one step and says what it was.

    With `verbose="auto"` the bar shows only on a terminal, and only after 3 seconds.
    """
    auto = verbose == "auto"
    layout = "{desc}: step {n} [{elapsed}{postfix}]"
    with tqdm(
        desc=name,
        bar_format=layout,
        disable=None if auto else not verbose,
        delay=3 * auto,
        leave=not auto,
        miniters=1,
    ) as bar:

        def step(text: str) -> None:
            bar.set_postfix_str(text, refresh=False)
            bar.update()

        yield step
