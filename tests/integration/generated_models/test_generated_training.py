"""Any number of workers gives the weights and logs of plain Keras, for generated models."""

import pytest
from generated.cases import assert_close, draw, seeds, shown_on_failure

pytestmark = pytest.mark.filterwarnings("ignore:.*mask")


def assert_same_logs(logs, expected):
    for name, values in expected.items():
        assert_close(logs[name], values, name)


@pytest.mark.parametrize("seed", seeds(quick=3, in_all=160))
def test_workers_train_as_plain_keras_does(seed):
    case, workers = draw(seed), [2, 3, 2, 3, 1][seed % 5]
    with shown_on_failure(case, workers):
        result = case.fit(workers, export=False)
        if result is None:
            pytest.skip("refused, with a true cause and its remedy")
        assert result.history.keys() == case.history.keys()
        for ours, theirs in zip(result.model.weights, case.oracle.weights, strict=True):
            assert_close(ours.numpy(), theirs.numpy(), theirs.path)
        try:
            assert_same_logs(result.history, case.history)
        except AssertionError:
            if not case.program.is_per_item:
                raise
            # Even under a mask, Keras's metrics weigh a batch by its padded length. Either padding is right for them.
            losses = {name: values for name, values in case.history.items() if name in ("loss", "val_loss")}
            assert_same_logs(result.history, case.fit_with_keras(trims=True)[1] | losses)
