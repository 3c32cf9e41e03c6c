"""Finding the pretrained checkpoint to which a saved model refers."""

from pathlib import Path

from cilbench.budgets.pretrained_weights import PretrainedWeights, get_weights_path, open_weights
from cilbench.errors import InputError
from cilbench.networks.pretrained import WEIGHT_SUFFIXES, cache_pretrained_weights
from cilbench.records.schema import Record


def find_pretrained_weights(model_path: Path, record: Record) -> PretrainedWeights:
    """Return the checkpoint of `record`, the run that saved the model at `model_path`.

    If it is not cached, published weights are downloaded, and a local file is read from beside the model.
    """
    expected_digest = Path(record.pretrained_digest).name
    if not get_weights_path(expected_digest).exists():
        source = Path(record.pretrained.rpartition(" ")[0]).name
        if source.endswith(WEIGHT_SUFFIXES):
            if not (weights_path := model_path.with_name(source)).exists():
                raise InputError(
                    f"{model_path.name} refers to the pretrained weights {source}, which are not in the "
                    f"cache; copy that file to {model_path.parent}"
                )
            source = str(weights_path)
        shape = record.protocol.image_shape
        digest = cache_pretrained_weights(source, record.backbone, shape, record.input_size)
        if digest != expected_digest:
            raise InputError(
                f"{source} has the digest {digest}, but {model_path.name} needs weights with the digest "
                f"{expected_digest}; copy {get_weights_path(expected_digest)} from where it was trained"
            )
    return open_weights(expected_digest)
