"""The role of each column of a forecast table, and the layout of forecasts in columns."""
