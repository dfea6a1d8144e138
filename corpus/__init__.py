"""Files or a hub data set to documents."""

from common.moved import keep_old_names

keep_old_names(__name__)
