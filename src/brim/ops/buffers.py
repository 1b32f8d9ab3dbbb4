"""What flows between ops: buffers whose heights are named extents, and the limits on those."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, NamedTuple


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit


class Extent(Enum):
    """What a buffer has one row for. A step uses the first rows; the plan holds them all."""

    TOKENS = auto()  # the new tokens of every sequence in a step, end to end
    WANTED = auto()  # those whose hidden states are needed: the last one or more of each sequence
    POOLED = auto()  # the tokens of all the ranks that share their experts
    SEQUENCES = auto()  # the sequences in a step
    BLOCKS = auto()  # the block tables of those sequences, end to end
    SEATS = auto()  # running sequences, each of which keeps its row from step to step
    OUTPUTS = auto()  # the rows of one tile of logits
    MASKS = auto()  # the rows of a tile that allow only some tokens
    EDITS = auto()  # the changes to single logits in a tile
    PATCHES = auto()  # the patches of the pictures being encoded. A tile of them is TOKENS
    GROUPS = auto()  # the pictures, or windows of one, that a tile of patches touches
    GROUP_BLOCKS = auto()  # the blocks that hold those groups' keys and values
    MEDIA = auto()  # the encoder's outputs, a row for each token, kept from step to step
    STATES = auto()  # a recurrent layer's: one for each seat, then the snapshots. Kept too


@dataclass(frozen=True)
class Limits:
    """The largest step that the scheduler may build."""

    max_num_batched_tokens: int
    max_num_seqs: int
    max_model_len: int
    max_logprobs: int
    block_size: int
    tile_rows: int  # logits are computed this many rows at a time, however many are wanted
    vocab_size: int
    max_media_tokens: int = 0  # of one picture or pair of frames; zero leaves the encoder out
    patches_per_token: int = 1
    pooled_ranks: int = 1
    snapshots: int = 0

    def rows(self, extent: Extent) -> int:
        sequences = min(self.max_num_seqs, self.max_num_batched_tokens)
        outputs = min(self.tile_rows, self.max_num_batched_tokens)
        media = max(self.max_media_tokens, self.max_num_batched_tokens)
        patches = media * self.patches_per_token
        return {
            Extent.TOKENS: self.max_num_batched_tokens,
            Extent.WANTED: self.max_num_batched_tokens,
            Extent.POOLED: self.pooled_ranks * self.max_num_batched_tokens,
            Extent.SEQUENCES: sequences,
            Extent.BLOCKS: sequences * ceil_div(self.max_model_len, self.block_size),
            Extent.SEATS: self.max_num_seqs,
            Extent.OUTPUTS: outputs,
            Extent.MASKS: outputs,
            Extent.EDITS: self.vocab_size,
            Extent.PATCHES: patches,
            Extent.GROUPS: ceil_div(self.max_num_batched_tokens, 16),
            Extent.GROUP_BLOCKS: ceil_div(patches, self.block_size),
            Extent.STATES: self.max_num_seqs + self.snapshots,
            Extent.MEDIA: max(2 * media, 4096),
        }[extent]


Kind = Literal["activation", "float32", "int32", "int64"]  # a back end chooses the first's type


@dataclass(frozen=True, eq=False)
class Buffer:
    """[rows, width] values in the workspace."""

    rows: Extent
    width: int = 1
    kind: Kind = "activation"


@dataclass(frozen=True, eq=False)
class KVCache:
    """One layer's keys and values, kept in blocks. Queries see the last `window` of them."""

    heads: int
    key_dim: int
    value_dim: int
    window: int | None = None
    transient: bool = False  # an encoder's: GROUP_BLOCKS blocks of its own, in the workspace
    latent: bool = False  # a value is the first `value_dim` of its key, and is not stored again
    lane: int = 0  # caches of different lanes lie over one another: a block serves only one lane


@dataclass(frozen=True, eq=False)
class TokenCache:
    """The id of the token in each cache slot: a history for penalties that needs no other bound."""


class Span(NamedTuple):
    """One sequence's share of a step. Its queries are the last `rows` of its `length` keys."""

    first_row: int
    rows: int
    length: int
    table: int  # where its blocks start in `Batch.tables`


@dataclass(frozen=True)
class Batch:
    """The inputs of a step."""

    tokens: Buffer  # [TOKENS] ids. `~seat` stands for that seat's entry in `latest`
    positions: Buffer  # [TOKENS, axes] for RoPE alone
    slots: Buffer  # [TOKENS] block * block_size + offset. A negative slot is not written
    spans: Buffer  # [SEQUENCES] of `Span`, in the order of their rows
    tables: Buffer  # [BLOCKS]
    latest: Buffer  # [SEATS] the token last sampled, which the host may not have seen yet
    history: TokenCache
    media: Buffer | None = None  # [MEDIA] what `Embed` is supplied with
    deep_media: tuple[Buffer, ...] = ()  # more of it, one to add after each of the first layers
    # [SEQUENCES, 2] the row of each state that a span starts from (-1 for zeros), and the row in
    # which it leaves its own. No span writes a row that another in the step reads or writes.
    states: Buffer | None = None


@dataclass(frozen=True)
class Routes:
    """The experts that each row goes to, best first."""

    experts: Buffer  # [rows, chosen] int32
    weights: Buffer  # the same shape, float32


class Draw(NamedTuple):
    """How one row of logits becomes a token. Each field is an int64 or a float64."""

    forced: int = -1  # unless negative, the token: nothing is sampled
    seat: int = -1  # unless negative, the row of `Batch.latest` that also receives the token
    logprobs: int = -1  # how many of the likeliest tokens to score; negative for no scores at all
    mask: int = -1  # unless negative, the row of `Choices.masks` that applies
    first_edit: int = 0
    edits: int = 0
    table: int = 0  # the history that penalties count: its blocks in `Batch.tables`,
    prompt_length: int = 0  # the tokens that only the repetition penalty sees,
    length: int = 0  # and all of its tokens; zero when there is no penalty
    top_k: int = 0  # zero for all
    uniform: float = 0.0  # the randomness, in [0, 1)
    temperature: float = 0.0  # zero takes the first of the largest logits
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0


@dataclass(frozen=True)
class Choices:
    """The inputs of one tile of logits."""

    rows: Buffer  # [OUTPUTS] which rows of the step's hidden states
    draws: Buffer  # [OUTPUTS] of `Draw`
    masks: Buffer  # [MASKS] a bit for each token, low bits first; a clear bit forbids it
    edit_tokens: Buffer  # [EDITS] distinct within a row
    edit_values: Buffer  # [EDITS] added to those tokens' logits; may be -inf


@dataclass(frozen=True)
class Scores:
    """Log-probabilities of the unedited logits. Column 0 is for the chosen token.

    The next `Draw.logprobs` columns are the likeliest tokens, in any order.
    """

    tokens: Buffer  # [OUTPUTS, 1 + max_logprobs]
    logprobs: Buffer  # the same shape
    ranks: Buffer  # [OUTPUTS] one more than the number of logits above the chosen token's
