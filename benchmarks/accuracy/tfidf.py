"""A TF-IDF baseline: unigrams and bigrams, and a linear SVM with scikit-learn's defaults."""

from ..harness.workloads import get_data_directory

CASES = ("tfidf",)
EVALUATION_SPLITS = {"banking77": "test", "sst2": "dev", "goemotions": "test", "imdb": "test"}


def run_case(name: str, round_count: int) -> None:
    """Print the accuracy on each data set, or micro F1 on a multi-label one."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.metrics import accuracy_score, f1_score
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import LinearSVC

    from minibert import read_splits
    from minibert.data.labels import LabelSpace

    for dataset, split in EVALUATION_SPLITS.items():
        splits = read_splits(get_data_directory() / dataset)
        label_space = LabelSpace.from_examples(splits["train"])
        model = make_pipeline(TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True), OneVsRestClassifier(LinearSVC()))
        model.fit(splits["train"].texts, label_space.encode(splits["train"])[:])
        targets = label_space.encode(splits[split])[:]
        predictions = model.predict(splits[split].texts)
        is_multi_label = targets.ndim == 2
        score = (
            f1_score(targets, predictions, average="micro") if is_multi_label else accuracy_score(targets, predictions)
        )
        print(f"TF-IDF, {dataset} {split}: {score:.4f}")
