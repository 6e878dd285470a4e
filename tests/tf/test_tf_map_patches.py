import keras
import numpy as np
import voxwin_tf

import voxwin


def test_map_patches_runs_keras_model_in_inference_mode(rng):
    keras.utils.set_random_seed(0)
    image = keras.Input((None, None, 1))
    scores = keras.layers.Dropout(0.5)(keras.layers.Conv2D(3, 3)(image))
    model = keras.Model(image, {"scores": scores, "coarse": keras.layers.MaxPool2D()(scores)})
    x = rng.integers(0, 9, (1, 20, 26, 1), np.uint8)
    expected = model(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]))
    for fn in model, voxwin_tf.convert(model), lambda patches: model(patches):
        out = voxwin.map_patches(fn, x, 10, crop=1, channels_last=True)
        assert out.keys() == expected.keys()
        for key, result in out.items():
            np.testing.assert_allclose(result, expected[key], atol=1e-5)
