"""Sweeps over settings and seeds, behind `lightning-rl study`. The study file is the interface.

It has these keys.

- `config`: The base config, or a list. Each is a shipped name, or a path relative to the file.
- `settings`: Flags of `fit` for every trial. A trial has one thread unless `threads` is set.
- `grid`: The axes, of which every combination is run. An axis is a flag with a list of values, or a
    name with settings for each of its labels, as in `N: {250: {…}, 1000: {…}}`.
- `variants`: Named groups of settings. They form a last axis, called `variant`.
- `seeds`: The number of seeds for each point, by default 10, or a list of seeds.
- `measure`: The numbers to take from each trial, under names that you choose. Each is the name of
    a logged scalar, for its last value, or the keys of a `Measure`.
- `curves`: The logged scalars to draw as learning curves.
- `x_scale`: That of the first axis, in the plot and for the fitted slope: `linear`, `inverse_sqrt`,
    or `log`, which makes both axes of the plot logarithmic.
- `across`: An axis, such as `data.env`, over which each measure's interquartile mean is also taken.
    Its interval takes the variance within each game. The measure must have one scale in all, as
    `test/human_normalised` has in `studies/atari_fast`.
- `title`: That of the results.

A study writes these files.

- `results.csv`: A row for each trial and measure, with the axes, `seed`, `status`, `measure` and
    `value`.
- `curves.csv`: A row for each logged value of each curve.
- `summary.csv`, `summary.md`, `across.csv`: The estimates, with their intervals.
- `figure.png`, `figure.pdf`: A panel for each curve and each measure.
- `log.txt` and `trial.json`, in each trial's folder. The latter holds `format_version` (2), the
    settings and all the logged scalars.
"""
