"""Apart from the filters, so that parsing flags does not import them."""

FILTER_NAMES = (
    "servicetopology",
    "masterservice",
    "discardcloudservice",
    "inclusterconfig",
    "nodeportisolation",
    "forwardkubesvctraffic",
    "serviceenvupdater",
)
