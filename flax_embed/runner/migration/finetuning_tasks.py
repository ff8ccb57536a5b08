"""How `finetune` trained in format 2: another split, other targets, another choice of step."""

import numpy as np

from flax_embed.data.examples import Example
from flax_embed.data.splits import random_tenth
from flax_embed.runner.tasks.supervised import SupervisedTask
from flax_embed.runner.tasks.tagging import TaggedTokens, Tagging, tagged_tokens
from flax_embed.runner.tasks.text_labels import Classification, Regression
from flax_embed.text.entities import Scheme
from flax_embed.text.labelled import LabelledTexts


class _Classification(Classification):
    main_score = "accuracy"

    @staticmethod
    def hold_out(data: LabelledTexts) -> np.ndarray:
        return random_tenth(len(data))


class _Regression(Regression):
    main_score = "spearman"

    @staticmethod
    def hold_out(data: LabelledTexts) -> np.ndarray:
        return random_tenth(len(data))

    @staticmethod
    def label_scale(values: np.ndarray) -> tuple[float, float]:
        return 0.0, 1.0


class _Tagging(Tagging):
    def examples(self) -> list[Example]:
        """A space stood between all words, and a subword whose tag the file lacks had no target."""
        labels = self.class_names()
        self.give_head(labels)
        reader = self.model.reader()
        sentences = []
        for ids, positions, tags in tagged_tokens(
            self.splits.train, Scheme(self.splits.whole.classes()), reader, spaced=True
        ):
            known = [tag in labels for tag in tags]
            sentences.append(TaggedTokens(ids, positions[known], [t for t in tags if t in labels]))
        return self.windows(sentences)


FORMAT_2_TASKS: dict[str, type[SupervisedTask]] = {
    "classification": _Classification,
    "regression": _Regression,
    "tagging": _Tagging,
}
