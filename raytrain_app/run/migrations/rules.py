"""The rules that have changed between releases. A stored run keeps those that it began under.

`tokenisation` and `first_format` are the fields of the run's `Record`.
"""


def trains_replies_as_served(tokenisation: int) -> bool:
    """Tells whether each reply follows the prompt that a server builds, and a split chat is sampled as one row."""
    return tokenisation >= 2


def follows_tokenizer_json(tokenisation: int) -> bool:
    """Tells whether a text has the ids of the model's tokenizer.json, and not those of its family's class."""
    return tokenisation >= 3


def keeps_the_adapters_stop_tokens(tokenisation: int) -> bool:
    return tokenisation >= 3


def lends_a_pad_token(tokenisation: int) -> bool:
    """Tells whether a pooling head borrows a pad token from a tokenizer that has none."""
    return tokenisation >= 3


def keeps_copies_together(tokenisation: int) -> bool:
    """Tells whether `data.eval_fraction` keeps a row with its copies, and a row of each source and class."""
    return tokenisation >= 4


def redraws_invisible_images(tokenisation: int) -> bool:
    """Tells whether an image that would be black or blank is redrawn, or else is a bad row."""
    return tokenisation >= 4


def applies_every_processor_key(tokenisation: int) -> bool:
    """Tells whether a key of `model.processor` that the library would ignore is made to work, or else refused."""
    return tokenisation >= 4


def reads_every_field_of_a_chat(tokenisation: int) -> bool:
    """Tells whether a chat may have a template's own roles and fields, and one that is left out can refuse the row."""
    return tokenisation >= 4


def writes_reasoning_inline(tokenisation: int) -> bool:
    """Tells whether reasoning that a template has no place for goes into the content, and is not refused or lost."""
    return tokenisation >= 4


def recognises_templated_prompts(tokenisation: int) -> bool:
    """Tells whether a prompt that the chat template has already written is left as it is."""
    return tokenisation >= 4


def checks_the_tokens_of_targets(tokenisation: int) -> bool:
    """Tells whether an unknown token in an encoder-decoder's target, or a stop inside a completion, is noticed."""
    return tokenisation >= 4


def reads_every_kind_of_label(tokenisation: int) -> bool:
    """Tells whether a classifier reads pairs, token types and masks, and knows a label in any of its spellings."""
    return tokenisation >= 4


def inherits_from_the_earlier_stage(first_format: int) -> bool:
    """Tells whether `model.init_from` passes on its settings, and its adapter's own base."""
    return first_format >= 2


def accounts_for_columns(tokenisation: int) -> bool:
    """Tells whether an unread column can stop a job, and typed special tokens are an error by default."""
    return tokenisation >= 4


def limits_replies_by_the_data(tokenisation: int) -> bool:
    """Tells whether `eval.max_new_tokens` follows the data by default. It used to be 128."""
    return tokenisation >= 4


def reads_context_beside_any_prompt(tokenisation: int) -> bool:
    """Tells whether a row's system prompt, tools and history are read whichever columns hold its prompt."""
    return tokenisation >= 4


def reads_workbooks_as_shown(tokenisation: int) -> bool:
    """Tells whether a merged cell fills all of its rows, and an error in an optional column makes a row bad."""
    return tokenisation >= 4


def reads_images_under_every_objective(tokenisation: int) -> bool:
    """Tells whether an objective other than sft may show a language model images."""
    return tokenisation >= 4


def leaves_out_image_marks(tokenisation: int) -> bool:
    """Tells whether a job that trains without a row's images also leaves out their parts and typed marks."""
    return tokenisation >= 4


def drops_images_after_the_last_reply(tokenisation: int) -> bool:
    return tokenisation >= 4


def reads_more_image_rows(tokenisation: int) -> bool:
    """Tells whether a reply may spell out the image token, and a part's `value` wins over a column of images."""
    return tokenisation >= 4


def leaves_leaks_out(tokenisation: int) -> bool:
    """Tells whether a run's evaluations leave out the eval rows that occur in its training data."""
    return tokenisation >= 5
