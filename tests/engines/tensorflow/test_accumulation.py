import tensorflow as tf

from tpukit.engines.tensorflow.accumulation import accumulate_gradients


def test_accumulation_sums_tokens_rather_than_averaging_means():
    losses, weight = tf.ragged.constant([[4.0], [1.0, 1.0, 1.0]]), tf.Variable(1.0)

    def one_pass(index):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(losses[index] * weight)
        return tape.gradient(loss, [weight]), (loss, tf.cast(tf.size(losses[index]), tf.float32))

    run = tf.function(lambda n: accumulate_gradients(one_pass, n, [weight], (0.0, 0.0)))
    (gradient,), (loss, tokens) = run(tf.constant(2))
    assert float(loss / tokens) == float(gradient / tokens) == 1.75
