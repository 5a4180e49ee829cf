"""Declares the part of `ModelConfig` for multi-token prediction (MTP)."""

from pydantic import Field

from megasp.config.base import Section

PREDICTION_PREFIX = "mtp."  # Of the parameters of its layers. The number of the layer follows.
PREDICTION_RECIPE_FIELDS = ("mtp_num_layers", "mtp_loss_scaling_factor")
# They say what a checkpoint holds beside the model, and change nothing that the model computes.
PREDICTION_STORAGE_FIELDS = ("mtp_stored_layers", "mtp_table_copies")
_MOST_DEPTHS = 64


class PredictionFields(Section):
    mtp_num_layers: int = Field(
        default=0, ge=0, le=_MOST_DEPTHS, description="train N layers that each predict one token further ahead"
    )
    mtp_loss_scaling_factor: float = Field(default=0.1, ge=0, description="weight of the mean of their losses")
    # No flag sets these.
    mtp_stored_layers: int = Field(default=0, ge=0, le=_MOST_DEPTHS)  # Those of the checkpoint, trained or not.
    # Whether the imported files repeated the embedding and the head in those layers. None leaves it to the family.
    mtp_table_copies: bool | None = None

    @property
    def prediction_layers(self) -> int:
        """The number of MTP layers among the weights. The first `mtp_num_layers` of them run."""
        return max(self.mtp_num_layers, self.mtp_stored_layers)


def is_for_prediction(name: str) -> bool:
    """Tell whether the parameter `name` belongs to a layer for multi-token prediction."""
    return name.startswith(PREDICTION_PREFIX)
