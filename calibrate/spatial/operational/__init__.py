"""The `operational` preset. At location s and time t, on the scale log(1 + PM2.5), component m of the model is

    air(s, t) = background(s, t) + effect_m(s, t) + residual_m(s, t)
    reading(s, t) = air(s, t) + instrument noise

There is one component for each forecast model, and a last one with no forecast effect. The predictive distribution is
their mixture, with weights that depend on the location and the lead.
"""
