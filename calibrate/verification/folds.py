"""Spatial cross-validation folds of monitors."""

import numpy as np

from smokecal.calibrate.data import History

# Monitors closer than this sample the same air, so holding out only one of them would leak its readings.
COLLOCATED_KM = 0.5


def assign_site_folds(history: History, fold_count: int) -> list[np.ndarray]:
    """Return the site indices of each of at most `fold_count` folds. Collocated monitors share a fold.

    Sites are assigned round-robin, in order of their first reading and then from west to east. Each fold therefore
    spans the region, and a monitor that starts later changes the fold of no earlier one.
    """
    sites = history.sites
    first_step = np.isfinite(history.observed).argmax(axis=0)
    is_collocated = sites.compute_distances(sites) < COLLOCATED_KM
    site_fold = np.full(len(sites), -1)
    cluster_count = 0
    for site in np.lexsort((history.ids, sites.longitude, first_step)):
        neighbor_folds = site_fold[is_collocated[site] & (site_fold >= 0)]
        if len(neighbor_folds):
            site_fold[site] = neighbor_folds[0]
        else:
            site_fold[site] = cluster_count % fold_count
            cluster_count += 1
    return [np.flatnonzero(site_fold == fold) for fold in range(min(fold_count, cluster_count))]
