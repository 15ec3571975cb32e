# For a release in the parent, which runs nothing. Give `children` beside it.
aggregate: {enabled: false}
discover: {enabled: false, nodesMayReadRules: false}
