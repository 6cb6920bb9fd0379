"""The input and the network of recommender.py: it scores each candidate of a list, given the user's history."""

from tensorkiln.compat import tf1 as tf

CANDIDATES, HISTORY = "item_", "user_history_item_"
CATEGORIES = ("id", "type", "year")
LABEL, PAST_RATINGS = "item_relevance", "history_item_relevance"
NEUTRAL_RATING = 3.5


def parse(records):
    """Lists are padded with "" and 0. No rating is 0."""
    lists = {name: tf.VarLenFeature(tf.float32) for name in (LABEL, PAST_RATINGS)}
    titles = {}
    for side in (CANDIDATES, HISTORY):
        lists |= {side + name: tf.VarLenFeature(tf.string) for name in CATEGORIES}
        titles[side + "title"] = tf.VarLenFeature(tf.string)
    lists, titles, _ = tf.io.parse_sequence_example(records, lists, titles)
    features = {name: tf.sparse.to_dense(values) for name, values in (lists | titles).items()}
    return features, features.pop(LABEL)


def input_fn(folder, batch_size, is_training=False):
    records = tf.data.TFRecordDataset(sorted(tf.gfile.Glob(f"{folder}/part-r-*")))
    return (records.shuffle(10_000).repeat() if is_training else records).batch(batch_size).map(parse)


def serving_input_fn():
    records = tf.placeholder(tf.string, [None], name="records")
    return tf.estimator.export.ServingInputReceiver(parse(records)[0], {"records": records})


def embedder(name, params):
    """A function from tokens to vectors. Unknown tokens share the last."""
    (path,) = tf.gfile.Glob(f"{params['data_dir']}/vocabularies/item_{name}_voc_file/part-*")
    with tf.gfile.GFile(path) as file:
        tokens = file.read().split("\n")[:-1]
    places = tf.lookup.KeyValueTensorInitializer(tokens, tf.range(len(tokens)), tf.string)
    table = tf.lookup.StaticHashTable(places, len(tokens))
    start = tf.truncated_normal_initializer(stddev=0.05)
    vectors = tf.get_variable(name, [len(tokens) + 1, params["embedding_size"]], initializer=start)
    return lambda values: tf.gather(vectors, table.lookup(values))


def scores_of(features, params, is_training):
    embed = {name: embedder(name, params) for name in (*CATEGORIES, "title")}
    size = params["embedding_size"]
    cell = tf.nn.rnn_cell.LSTMCell(size)

    def items(side):
        # A batch may hold no word at all, and the LSTM needs one step.
        titles = tf.pad(features[side + "title"], [[0, 0], [0, 0], [0, 1]])
        lists, length, width = tf.unstack(tf.shape(titles))
        words = tf.reshape(titles, [lists * length, width])
        counts = tf.reduce_sum(tf.cast(tf.not_equal(words, ""), tf.int32), 1)
        _, state = tf.nn.dynamic_rnn(cell, embed["title"](words), counts, dtype=tf.float32)
        parts = [embed[name](features[side + name]) for name in CATEGORIES]
        return tf.concat([*parts, tf.reshape(state.h, [lists, length, size])], 2)

    # One item of padding, so that no history is empty.
    features = {
        name: tf.pad(values, [[0, 0], [0, 1], [0, 0]][: values.shape.rank]) if "history" in name else values
        for name, values in features.items()
    }
    ratings = features[PAST_RATINGS][:, :, None]
    liking = tf.sign(ratings) * (ratings - NEUTRAL_RATING)
    taste = tf.reduce_sum(liking * items(HISTORY), 1, keepdims=True) / ratings_counted(ratings)
    candidates = items(CANDIDATES)
    hidden = tf.layers.dense(tf.concat([candidates, candidates * taste], 2), 32, tf.nn.relu)
    hidden = tf.layers.dropout(hidden, params["dropout"], training=is_training)
    return tf.layers.dense(hidden, 1, use_bias=False)[:, :, 0] + tf.reduce_sum(candidates * taste, 2)


def ratings_counted(ratings):
    return tf.maximum(tf.reduce_sum(tf.sign(ratings), 1, keepdims=True), 1)


def ordered_pairs(ratings, scores):
    """The share of the pairs of differently rated candidates that the scores put in the right order."""
    is_pair = (ratings[:, :, None] > ratings[:, None, :]) & (ratings[:, None, :] > 0)
    is_right = scores[:, :, None] > scores[:, None, :]
    return tf.metrics.mean(tf.cast(is_right, tf.float32), tf.cast(is_pair, tf.float32))


def model_fn(features, labels, mode, params):
    scores = scores_of(features, params, mode == tf.estimator.ModeKeys.TRAIN)
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, predictions={"scores": scores})

    padding = (tf.sign(labels) - 1) * 1e4
    loss = tf.losses.softmax_cross_entropy(tf.nn.softmax(labels + padding), scores + padding)
    if mode == tf.estimator.ModeKeys.EVAL:
        metrics = {"ordered_pairs": ordered_pairs(labels, scores)}
        return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)

    step = tf.train.get_global_step()
    update = tf.train.AdamOptimizer(params["learning_rate"]).minimize(loss, step)
    if params["ema_decay"]:
        with tf.control_dependencies([update]):
            update = tf.train.ExponentialMovingAverage(params["ema_decay"]).apply(tf.trainable_variables())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=update)
