"use strict";
// The way back from a trial leads to the rows that the reader came from.
function leadBack(state) {
  const back = document.getElementById("back");
  if (back && state) back.hash = state;
}

leadBack(location.search.slice(1));
